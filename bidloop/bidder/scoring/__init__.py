"""From a row to its predictions, by the version that the model topic names."""
