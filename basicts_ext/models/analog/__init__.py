"""AnalogNet: pools earlier days by learned similarity, and corrects the result with a small network."""
