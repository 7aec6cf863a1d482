"""Scores of a clustering: its cost, the silhouette, Davies-Bouldin and Calinski-Harabasz."""
