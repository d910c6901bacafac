//! Redacts a request's secrets from its response, before any caller can log the response.
//!
//! A server may truncate or escape a secret that it quotes, so every long enough fragment of the
//! secret is redacted. Each byte becomes a star, which keeps a protobuf message's lengths valid.

use std::collections::HashSet;

use http::{HeaderMap, HeaderValue};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, percent_encode};
use tonic::Status;

use super::response::ClientResponse;
use crate::http::credentials::Authorization;

/// The length of the fragments of a secret that are searched for. Shorter fragments, and shorter
/// header or query values, would match ordinary words.
const PIECE: usize = 8;
/// The shortest password or token that is redacted, in bytes. A header or query value that is not
/// known to be a secret is redacted only if it has at least [`PIECE`] bytes.
const SHORTEST: usize = 4;

/// The fragments of one request's secrets, to search its response for.
#[derive(Default)]
pub(super) struct Redactor {
    pieces: HashSet<Vec<u8>>,
    lengths: HashSet<usize>,
}

impl Redactor {
    /// Collects the secrets in the configured `headers` and in the URL's `query`.
    pub(super) fn of<'a>(headers: impl Iterator<Item = &'a HeaderValue>, query: &str) -> Self {
        let mut secrets = Self::default();
        for value in headers {
            match Authorization::parse(&String::from_utf8_lossy(value.as_bytes())) {
                Some(Authorization::Bearer(token)) => secrets.add(token.as_bytes(), SHORTEST),
                Some(Authorization::Basic(pair)) => {
                    let encoded = value.as_bytes().rsplit(|&byte| byte == b' ').next();
                    secrets.add(encoded.unwrap_or_default(), SHORTEST);
                    // With no password, the user name is itself the secret, such as an API key.
                    let secret = pair.splitn(2, |&byte| byte == b':').filter(|p| !p.is_empty());
                    secrets.add(secret.last().unwrap_or_default(), SHORTEST);
                }
                None => secrets.add(value.as_bytes(), PIECE),
            }
        }
        for pair in query.split('&') {
            let value = pair.split_once('=').map_or(pair, |(_, value)| value).as_bytes();
            secrets.add(value, PIECE);
            secrets.add(&percent_decode(value).collect::<Vec<_>>(), PIECE);
        }
        secrets
    }

    fn add(&mut self, secret: &[u8], shortest: usize) {
        if secret.len() >= shortest {
            let length = secret.len().min(PIECE);
            self.lengths.insert(length);
            self.pieces.extend(secret.windows(length).map(Vec::from));
        }
    }

    fn redact(&self, text: &[u8]) -> Vec<u8> {
        let mut clean = text.to_vec();
        for &length in &self.lengths {
            for (at, piece) in text.windows(length).enumerate() {
                if self.pieces.contains(piece) {
                    clean[at..at + length].fill(b'*');
                }
            }
        }
        clean
    }

    pub(super) fn redact_response(&self, response: &mut ClientResponse) {
        if !self.pieces.is_empty() {
            response.body = self.redact(&response.body).into();
            self.redact_grpc_message(&mut response.headers);
        }
    }

    fn redact_grpc_message(&self, headers: &mut HeaderMap) {
        let Some(message) = headers.remove(Status::GRPC_MESSAGE) else { return };
        let clean = self.redact(&percent_decode(message.as_bytes()).collect::<Vec<_>>());
        let encoded = HeaderValue::try_from(percent_encode(&clean, NON_ALPHANUMERIC).to_string());
        headers.extend(encoded.map(|value| (Status::GRPC_MESSAGE, value)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_truncated_and_decoded_secrets_are_redacted_and_other_words_stay() {
        let headers = ["Bearer abcdefgh/ijklmnop", "Basic bWU6cGFzcw==", "key-123456", "team"];
        let headers = headers.map(HeaderValue::from_static);
        let secrets = Redactor::of(headers.iter(), "db=gpu&sig=q%2Bwertyui");
        for (said, expected) in [
            ("bad token abcdefgh/ij...", "bad token ***********..."),
            (r"abcdefgh\/ijklmnop", r"********\*********"),
            ("Basic bWU6cGFzcw== is me:pass", "Basic ************ is me:****"),
            ("team has no key-123456", "team has no **********"),
            ("gpu: q+wertyui", "gpu: *********"),
        ] {
            assert_eq!(String::from_utf8(secrets.redact(said.as_bytes())).unwrap(), expected);
        }
    }

    #[test]
    fn a_grpc_status_is_searched_as_it_reads_once_decoded() {
        let mut headers = HeaderMap::new();
        tonic::Status::unauthenticated("who is a%b#c?").add_header(&mut headers).unwrap();
        Redactor::of([HeaderValue::from_static("Bearer a%b#c")].iter(), "")
            .redact_grpc_message(&mut headers);
        assert_eq!(crate::http::grpc::status(&headers).unwrap().message(), "who is *****?");
    }
}
