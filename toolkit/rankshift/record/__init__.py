"""What a run says about itself: metrics, warnings, the timeline and trackers."""
