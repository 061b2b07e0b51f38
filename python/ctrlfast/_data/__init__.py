"""The estimators' input layer: any input becomes rows that can be checked and read in blocks."""
