"""How a run's processes talk: TLS, the clear comm, and the supervisor's link."""
