//! Scrape targets from files and DNS.
