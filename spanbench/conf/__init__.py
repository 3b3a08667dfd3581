"""What the user asked for: settings, manifests, user.conf and plug-in names."""
