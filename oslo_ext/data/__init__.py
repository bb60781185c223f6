"""What networks are trained and scored on: photos, generated scenes and simulated sensors."""
