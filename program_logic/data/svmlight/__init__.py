"""The svmlight format: from a file or its lines to sparse rows, in TensorFlow ops."""
