"""Speed, memory and quality measurements, each taken beside its peers in one run."""
