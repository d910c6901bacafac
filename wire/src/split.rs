//! Cuts an encoded request in two.
