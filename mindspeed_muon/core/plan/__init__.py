"""What each rank stores, computes and sends. All of it is data, worked out with no tensor and no collective."""
