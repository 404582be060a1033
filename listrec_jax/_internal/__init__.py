"""Infrastructure without domain logic: devices, hosts, CSR arrays, resource limits and config validation."""
