//! TLS, authentication, tenants, proxies and secrets.
