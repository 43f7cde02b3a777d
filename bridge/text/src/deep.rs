//! Room for the libraries that recurse through a caller's schema.

/// For the deepest schema that is within the limits. Only what is used takes memory.
const STACK_BYTES: usize = 512 << 20;

pub(crate) fn with_stack<T: Send>(
    work: impl FnOnce() -> Result<T, String> + Send,
) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        thread.map_err(|it| it.to_string())?.join().map_err(|_| "the schema can't be read")?
    })
}
