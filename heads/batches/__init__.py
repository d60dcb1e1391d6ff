"""From a cache's arrays to a head's inputs."""
