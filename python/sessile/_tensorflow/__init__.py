"""The adapter behind `sessile.tensorflow`."""
