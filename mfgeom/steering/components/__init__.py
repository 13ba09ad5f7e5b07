"""Through which heads and MLPs: who writes a direction, who reads it, and exact patching to confirm both."""
