"""Other libraries' formats for quantised layers."""
