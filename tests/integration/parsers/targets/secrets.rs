//! What reads a credential, and what hides one.

#[path = "../../../../src/config/diagnostic/redact.rs"]
mod redact;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use gpupipe_net::http::{Headers, ListenerConfig, Purpose, Senders};
use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::metrics::{Registry, Role};

use super::{Parser, texts, two_texts};

pub(super) const PARSERS: &[Parser] = &[
    Parser(authorization, || texts(&["Bearer t0ken", " bearer  t0ken ", "BASIC bWU6cGFzcw=="])),
    Parser(diagnostic, || {
        texts(&[
            "unknown field `é`\nurl = 'h://me:p@ss@h/p?t=1' # old\nauth = { T0ken = 12 }\nb = ['''c''']",
            "bad \"h://a@b?c\"\n[processors.a]\nb = \"c?#\"\n[[service.headers]]\n'a: b' = 1979-05-27",
        ])
    }),
];

static ENTRANCE: LazyLock<ListenerConfig> = LazyLock::new(|| {
    let senders = "auth = [{ bearer_token = 't0ken', tenant = 'a' }, \
                   { username = 'me', password = 'pass', tenant = 'b' }]";
    let mut table: BTreeMap<String, Senders> = toml::from_str(senders).unwrap();
    let context = Context::new(Registry::default().meter(Role::Receiver, "in"), "".as_ref());
    ListenerConfig::new(Purpose::Receiver, None, table.remove("auth"), Headers::default(), &context)
        .unwrap()
});

/// Only a scheme and its secret get in, and as their own tenant.
fn authorization(bytes: &[u8]) -> bool {
    let Ok(request) = http::Request::builder().header("authorization", bytes).body(()) else {
        return false;
    };
    let text = String::from_utf8_lossy(bytes);
    let expected = match text.split_ascii_whitespace().collect::<Vec<_>>()[..] {
        [scheme, "t0ken"] if scheme.eq_ignore_ascii_case("bearer") => Some("a"),
        [scheme, "bWU6cGFzcw=="] if scheme.eq_ignore_ascii_case("basic") => Some("b"),
        _ => None,
    };
    let Ok(tenant) = ENTRANCE.admit(&request) else { return false };
    assert_eq!(Some(&*tenant.unwrap().name), expected);
    true
}

/// Lines stay true, the place stays inside the text, and a password is hidden whatever follows it.
fn diagnostic(bytes: &[u8]) -> bool {
    const SECRET: &str = "hunter2";
    let (cause, rest) = two_texts(bytes);
    let text = format!("password = '{SECRET}'\n{rest}");
    let end = |byte: Option<&u8>| text.floor_char_boundary(byte.map_or(0, |&at| at.into()));
    let (a, b) = (end(bytes.first()), end(bytes.last()));
    let shown = redact::Redacted::new(&text, a.min(b)..a.max(b), &cause);
    assert!(shown.text.get(shown.span).is_some());
    assert_eq!(shown.text.matches('\n').count(), text.matches('\n').count());
    assert_eq!(shown.cause.chars().count(), cause.chars().count());
    assert!(!shown.text.lines().next().unwrap().contains(SECRET));
    toml::de::DeTable::parse(&text).is_ok()
}
