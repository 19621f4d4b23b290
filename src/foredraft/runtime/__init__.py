"""Start-up, devices, the memory plan, and the `Runtime` that every front end drives."""
