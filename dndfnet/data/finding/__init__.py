"""Finding the samples: layouts, the index, and which class each label means."""
