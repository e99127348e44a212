"""Statistics and measures of face sets, embeddings and scores."""
