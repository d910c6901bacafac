//! Buffers that are used again without being cleared. Zeroing or growing a new one for each request
//! costs a tenth of a gateway's CPU.

use parking_lot::Mutex;

const MAX_POOLED: usize = 5;
const MAX_POOLED_BYTES: usize = 4 << 20;

/// The idle buffers, and how many are lent. A small request may hold a large one, beyond what it is
/// charged, so those that are lent count too.
static POOL: Mutex<(Vec<Vec<u8>>, usize)> = Mutex::new((Vec::new(), 0));

/// Bytes that hold an earlier request until they are written, and go back to the pool when dropped.
pub struct Scratch {
    buffer: Vec<u8>,
    length: usize,
    is_pooled: bool,
}

impl Scratch {
    pub fn new(length: usize) -> Self {
        let pooled = {
            let (idle, lent) = &mut *POOL.lock();
            (*lent < MAX_POOLED).then(|| {
                *lent += 1;
                idle.pop().unwrap_or_default()
            })
        };
        let (is_pooled, mut buffer) = (pooled.is_some(), pooled.unwrap_or_default());
        if buffer.len() < length {
            buffer = vec![0; length];
        }
        Self { buffer, length, is_pooled }
    }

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
            let (idle, lent) = &mut *POOL.lock();
            *lent -= 1;
            if self.buffer.capacity() <= MAX_POOLED_BYTES {
                idle.push(std::mem::take(&mut self.buffer));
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
        assert!(waiting.iter().filter(|own| own.buffer.capacity() > 1).count() <= MAX_POOLED);
    }
}
