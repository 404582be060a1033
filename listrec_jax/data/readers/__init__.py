"""Reads tables from files, data frames, research layouts and downloads."""
