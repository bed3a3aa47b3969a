"""Boxes and regions, for object detection."""
