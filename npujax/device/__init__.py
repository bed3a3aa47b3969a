"""The torch side of the device. Importing this package loads nothing: see `bootstrap`."""
