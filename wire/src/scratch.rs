//! A pool of buffers that are reused without being cleared. Zeroing or growing a new buffer for
//! each request costs a tenth of a gateway's CPU.

use parking_lot::Mutex;

const MAX_POOLED: usize = 5;
const MAX_POOLED_BYTES: usize = 4 << 20;

struct Pool {
    idle: Vec<Vec<u8>>,
    /// The number of pooled buffers in use. They count against [`MAX_POOLED`] like idle ones,
    /// because a small request may get a large buffer, and so hold more memory than the memory
    /// limit counts for it.
    in_use: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { idle: Vec::new(), in_use: 0 });

impl Pool {
    /// Takes a buffer, unless [`MAX_POOLED`] are in use.
    fn take(&mut self) -> Option<Vec<u8>> {
        if self.in_use >= MAX_POOLED {
            return None;
        }
        self.in_use += 1;
        Some(self.idle.pop().unwrap_or_default())
    }
}

/// A buffer that returns to the pool when dropped. Until it is written, it may hold the bytes of an
/// earlier request.
pub struct Scratch {
    buffer: Vec<u8>,
    length: usize,
    is_pooled: bool,
}

impl Scratch {
    /// A buffer of `length` bytes, whose contents are unspecified.
    pub fn new(length: usize) -> Self {
        let pooled = POOL.lock().take();
        let is_pooled = pooled.is_some();
        let mut buffer = pooled.unwrap_or_default();
        if buffer.len() < length {
            buffer = vec![0; length];
        }
        Self { buffer, length, is_pooled }
    }

    /// Appends `more` to the buffer.
    pub fn extend(&mut self, more: &[u8]) {
        match self.buffer.get_mut(self.length..self.length + more.len()) {
            Some(room) => room.copy_from_slice(more),
            None => {
                self.buffer.truncate(self.length);
                self.buffer.extend_from_slice(more);
            }
        }
        self.length += more.len();
    }
}

impl AsRef<[u8]> for Scratch {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[..self.length]
    }
}

impl AsMut<[u8]> for Scratch {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[..self.length]
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.is_pooled {
            let mut pool = POOL.lock();
            pool.in_use -= 1;
            if self.buffer.capacity() <= MAX_POOLED_BYTES {
                pool.idle.push(std::mem::take(&mut self.buffer));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_requests_that_wait_hold_few_large_buffers() {
        let after_a_large_one = |_| {
            drop(Scratch::new(1 << 20));
            Scratch::new(1)
        };
        let waiting: Vec<_> = (0..30).map(after_a_large_one).collect();
        assert!(
            waiting.iter().filter(|scratch| scratch.buffer.capacity() > 1).count() <= MAX_POOLED
        );
    }
}
