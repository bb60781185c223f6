"""Depth maps to train and score on: real ones, generated ones, and sensors' noise."""
