"""The machinery that rules run on."""
