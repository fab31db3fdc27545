"""What is found out about a trained model besides its scores."""
