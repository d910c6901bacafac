//! gpupipe's own metrics, through a pipeline and directly.
