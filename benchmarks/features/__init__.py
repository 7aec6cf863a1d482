"""The suite `features`: each feature through each interface, and some at a large size."""
