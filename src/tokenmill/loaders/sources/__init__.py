"""Where models come from: folders, the hub, git and object stores."""
