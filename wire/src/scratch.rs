//! Buffers that are used again without being cleared. Zeroing or growing a new one for each request
//! costs a tenth of a gateway's CPU.

use parking_lot::Mutex;

const MAX_POOLED: usize = 4;
const MAX_POOLED_BYTES: usize = 4 << 20;

static POOL: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// Bytes that hold an earlier request until they are written, and go back to the pool when dropped.
#[derive(Default)]
pub(crate) struct Scratch {
    buffer: Vec<u8>,
    length: usize,
}

impl Scratch {
    pub(crate) fn new(length: usize) -> Self {
        let mut buffer = POOL.lock().pop().unwrap_or_default();
        if buffer.len() < length {
            buffer = vec![0; length];
        }
        Self { buffer, length }
    }

    pub(crate) fn extend(&mut self, more: &[u8]) {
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
        let mut pool = POOL.lock();
        if pool.len() < MAX_POOLED && self.buffer.capacity() <= MAX_POOLED_BYTES {
            pool.push(std::mem::take(&mut self.buffer));
        }
    }
}
