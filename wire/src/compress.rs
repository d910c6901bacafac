//! Snappy, gzip and zstd, in parts that can be joined without compressing again.
//!
//! A batch is compressed before it is acknowledged, yet a request should carry many batches. Each
//! format allows that: a snappy block is a length and then self-contained elements, a deflate
//! stream may go on after a flush, and a zstd body is any number of frames.

use std::io::{self, Read};

use flate2::{Compress, FlushCompress};
use parking_lot::Mutex;

use crate::proto::{Fields, Put};
use crate::scratch::Scratch;
use crate::{DecodeError, MAX_BODY_BYTES};

/// The gzip compression level. It is low, because on metrics higher levels cost several times the
/// CPU to save a few per cent.
const GZIP_LEVEL: u32 = 2;
const ZSTD_LEVEL: i32 = 1;
/// The largest zstd window accepted: 16 MiB, twice what HTTP lets a sender ask for.
const ZSTD_WINDOW_LOG: u32 = 24;
/// How much of a stream is decompressed before its size is checked again.
const DECOMPRESS_STEP: u64 = 1 << 20;
/// A gzip header that says: deflate, no file name, no time, unknown system.
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
/// The deflate block that ends a stream.
const EMPTY_FINAL_BLOCK: [u8; 2] = [3, 0];

/// The compression of a request or response body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    /// No compression, which headers call `identity`.
    None,
    /// Snappy's block format, as remote write uses it.
    Snappy,
    /// The gzip format.
    Gzip,
    /// The Zstandard format.
    Zstd,
}

/// A compressed piece of a request. [`Compression::join`] makes a body of one or more parts.
#[derive(Debug)]
pub struct Part {
    bytes: Box<[u8]>,
    plain_size: usize,
    /// The checksum of the uncompressed bytes. Only gzip needs it.
    crc: crc32fast::Hasher,
}

impl Part {
    /// Rebuilds a part from its stored [`bytes`](Self::bytes), uncompressed size and checksum.
    pub fn stored(bytes: Vec<u8>, plain_size: usize, plain_crc: u32) -> Self {
        let crc = crc32fast::Hasher::new_with_initial_len(plain_crc, plain_size as u64);
        Self { bytes: bytes.into(), plain_size, crc }
    }

    /// The compressed bytes, without the format's header and trailer.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The CRC-32 of the uncompressed bytes of a gzip part. It is 0 for other formats.
    pub fn plain_crc(&self) -> u32 {
        self.crc.clone().finalize()
    }

    /// Decompresses a snappy part, and compresses it again with the `snap` crate.
    pub(crate) fn recompress_snappy(&self) -> Option<Self> {
        let mut plain = Scratch::new(self.plain_size);
        let mut block = Vec::new();
        Compression::Snappy.join([self].into_iter(), &mut block);
        snap::raw::Decoder::new().decompress(&block, plain.as_mut()).ok()?;
        Some(Self::stored(snap_elements(plain.as_ref()).ok()?, self.plain_size, 0))
    }

    /// The compressed size.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The size before compression.
    pub fn plain_size(&self) -> usize {
        self.plain_size
    }
}

/// Compresses with the `snap` crate, and strips the length that begins a snappy block.
fn snap_elements(plain: &[u8]) -> io::Result<Vec<u8>> {
    let mut block = Scratch::new(snap::raw::max_compress_len(plain.len()));
    let size = snap::raw::Encoder::new().compress(plain, block.as_mut())?;
    let mut elements = Fields(&block.as_ref()[..size]);
    elements.varint().map_err(io::Error::other)?;
    Ok(elements.0.into())
}

/// Compresses to deflate blocks that end in a flush and refer to no earlier data, so that they can
/// be joined.
fn deflate(plain: &[u8]) -> io::Result<Vec<u8>> {
    // Compressors are reused from a pool. Each needs an aligned allocation of 350 KB, which glibc
    // does not fit into the space that the previous one freed. Making one for each batch would
    // therefore grow an agent's memory by a megabyte a second.
    static IDLE: Mutex<Vec<Compress>> = Mutex::new(Vec::new());
    let idle = IDLE.lock().pop();
    let mut compressor =
        idle.unwrap_or_else(|| Compress::new(flate2::Compression::new(GZIP_LEVEL), false));
    let mut out = Vec::new();
    // The flush is complete once the compressor leaves part of the buffer unused.
    while out.len() == out.capacity() {
        out.reserve(plain.len() / 8 + 64);
        compressor.compress_vec(
            &plain[compressor.total_in() as usize..],
            &mut out,
            FlushCompress::Sync,
        )?;
    }
    compressor.reset();
    // The pool needs no limit: it holds at most one compressor for each thread.
    IDLE.lock().push(compressor);
    Ok(out)
}

impl Compression {
    /// Reads a `Content-Encoding` or `grpc-encoding` header.
    pub fn parse(name: &str) -> Option<Self> {
        let known = [
            ("identity", Self::None),
            ("snappy", Self::Snappy),
            ("gzip", Self::Gzip),
            ("zstd", Self::Zstd),
        ];
        let found = known.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
        found.map(|&(_, compression)| compression)
    }

    /// The encoding's name in a header.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "identity",
            Self::Snappy => "snappy",
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
        }
    }

    /// A reader that decompresses a gzip or zstd `body`.
    fn stream(self, body: &[u8]) -> io::Result<Box<dyn Read + '_>> {
        if self == Self::Gzip {
            return Ok(Box::new(flate2::bufread::MultiGzDecoder::new(body)));
        }
        let mut zstd = zstd::Decoder::with_buffer(body)?;
        zstd.window_log_max(ZSTD_WINDOW_LOG)?;
        Ok(Box::new(zstd))
    }

    /// Compresses `plain` into a whole request body.
    pub fn body(self, plain: Vec<u8>) -> io::Result<Vec<u8>> {
        let mut body = Vec::new();
        self.join([&self.compress(plain)?].into_iter(), &mut body);
        Ok(body)
    }

    /// Compresses `plain` into a part that can be joined with others.
    pub fn compress(self, plain: Vec<u8>) -> io::Result<Part> {
        let plain_size = plain.len();
        let mut crc = crc32fast::Hasher::new();
        let bytes = match self {
            Self::None => plain.into(),
            Self::Snappy => snap_elements(&plain)?.into(),
            Self::Gzip => {
                crc.update(&plain);
                deflate(&plain)?.into()
            }
            Self::Zstd => zstd::bulk::compress(&plain, ZSTD_LEVEL)?.into(),
        };
        Ok(Part { bytes, plain_size, crc })
    }

    /// Appends to `out` one body that decompresses to the contents of all `parts`, in order.
    pub fn join<'a>(self, parts: impl Iterator<Item = &'a Part> + Clone, out: &mut Vec<u8>) {
        let plain_size: usize = parts.clone().map(Part::plain_size).sum();
        out.reserve(parts.clone().map(Part::size).sum::<usize>() + 32);
        match self {
            Self::None | Self::Zstd => {}
            Self::Snappy => out.put_raw_varint(plain_size as u64),
            Self::Gzip => out.extend_from_slice(&GZIP_HEADER),
        }
        for part in parts.clone() {
            out.extend_from_slice(&part.bytes);
        }
        if self == Self::Gzip {
            let mut crc = crc32fast::Hasher::new();
            for part in parts {
                crc.combine(&part.crc);
            }
            out.extend_from_slice(&EMPTY_FINAL_BLOCK);
            out.extend_from_slice(&crc.finalize().to_le_bytes());
            out.extend_from_slice(&(plain_size as u32).to_le_bytes());
        }
    }

    /// Decompresses `body`, up to [`MAX_BODY_BYTES`].
    pub fn decompress(self, body: bytes::Bytes) -> Result<bytes::Bytes, DecodeError> {
        self.decompress_if(body, |_| true)
    }

    /// Like [`decompress`](Self::decompress), but also fails if `allow` refuses a further number of
    /// decompressed bytes.
    pub fn decompress_if(
        self,
        body: bytes::Bytes,
        mut allow: impl FnMut(usize) -> bool,
    ) -> Result<bytes::Bytes, DecodeError> {
        let mut left = MAX_BODY_BYTES;
        self.decompress_within(body, |more| {
            if more > left || !allow(more) {
                return Err(DecodeError::body_too_large());
            }
            left -= more;
            Ok(())
        })
    }

    /// Decompresses `body`. `allow` is told the size of each further piece of output, and an error
    /// from it stops the decompression.
    pub fn decompress_within<E: From<DecodeError>>(
        self,
        body: bytes::Bytes,
        mut allow: impl FnMut(usize) -> Result<(), E>,
    ) -> Result<bytes::Bytes, E> {
        match self {
            Self::None => Ok(body),
            Self::Snappy => {
                let malformed =
                    |cause| DecodeError::malformed(format_args!("not a snappy block: {cause}"));
                let size = Fields(&body).varint().ok().and_then(|size| usize::try_from(size).ok());
                // Refuse a block that declares an impossible uncompressed size. At best, three
                // bytes of snappy expand to 64.
                let size = size.filter(|size| size / 22 <= body.len());
                let size = size.ok_or_else(|| malformed("its length is false"))?;
                allow(size)?;
                // Decompression fails unless it fills all of `size`, so an earlier request's bytes
                // in the pooled buffer cannot show through.
                let mut plain = Scratch::new(size);
                if snap::raw::Decoder::new().decompress(&body, plain.as_mut()) != Ok(size) {
                    return Err(malformed("it is damaged").into());
                }
                Ok(bytes::Bytes::from_owner(plain))
            }
            Self::Gzip | Self::Zstd => {
                // A zstd window that is too large is recognised by the error's text, because the
                // zstd crate gives no error code.
                let malformed = |error: io::Error| match error.to_string() {
                    cause if cause.contains("too much memory") => DecodeError::malformed(
                        "the zstd window is over the limit of 16 MiB; use a lower level",
                    ),
                    cause => DecodeError::malformed(format_args!("bad {}: {cause}", self.name())),
                };
                let mut plain = Vec::new();
                let mut stream = self.stream(&body).map_err(malformed)?;
                loop {
                    match stream
                        .by_ref()
                        .take(DECOMPRESS_STEP)
                        .read_to_end(&mut plain)
                        .map_err(malformed)?
                    {
                        0 => return Ok(plain.into()),
                        more => allow(more)?,
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn joined_parts_are_one_body(
            pieces in prop::collection::vec((prop::collection::vec(0..4u8, 0..60), 1..3000usize), 1..4),
        ) {
            let pieces: Vec<_> = pieces.iter().map(|(unit, times)| unit.repeat(*times)).collect();
            for compression in [Compression::None, Compression::Snappy, Compression::Gzip, Compression::Zstd] {
                let parts: Vec<_> = pieces.iter().map(|p| compression.compress(p.clone()).unwrap()).collect();
                let mut body = Vec::new();
                compression.join(parts.iter(), &mut body);
                if compression == Compression::Gzip {
                    // The body must be one gzip member, since some servers stop after the first.
                    let mut first = Vec::new();
                    flate2::read::GzDecoder::new(&*body).read_to_end(&mut first).unwrap();
                    prop_assert!(first == pieces.concat());
                }
                prop_assert!(compression.decompress(body.into()).unwrap() == pieces.concat());
            }
        }
    }

    #[test]
    fn a_block_that_is_shorter_than_it_claims_shows_no_earlier_request() {
        let block = snap::raw::Encoder::new().compress_vec(&[7; 20]).unwrap();
        Compression::Snappy.decompress(block.into()).unwrap();
        assert!(Compression::Snappy.decompress(vec![20, 0, b'a'].into()).is_err());
    }

    #[test]
    fn a_small_body_cannot_expand_without_limit() {
        for compression in [Compression::Snappy, Compression::Gzip, Compression::Zstd] {
            let part = compression.compress(vec![0; 1 << 20]).unwrap();
            let mut body = Vec::new();
            compression.join(std::iter::repeat_n(&part, 65), &mut body);
            assert_eq!(compression.decompress(body.into()), Err(DecodeError::body_too_large()));
        }
    }
}
