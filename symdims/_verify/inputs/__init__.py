"""This package makes the inputs on which two models are compared."""
