//! Each parser on generated input.
