"""Paths on the local file system and on Hadoop's, behind one interface."""
