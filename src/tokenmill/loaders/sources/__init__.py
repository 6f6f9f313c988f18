"""Where models come from: folders, the hub, ModelScope, git and object stores."""
