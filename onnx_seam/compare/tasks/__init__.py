"""Judge outputs by what they are for: classes, detections, masks, embeddings or text."""
