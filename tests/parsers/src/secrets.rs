//! Checks the parser of `Authorization` headers, and the hiding of secrets in config errors.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use gpupipe::fuzzing::redact;
use gpupipe_net::http::{Headers, ListenerAuth, ListenerConfig, Purpose};
use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::metrics::{Registry, Role};

use crate::parser::{Parser, split_first_line, text_seeds};

pub(crate) const PARSERS: &[Parser] = &[
    Parser::new(authorization, || {
        text_seeds(&["Bearer t0ken", " bearer  t0ken ", "BASIC bWU6cGFzcw=="])
    }),
    Parser::new(diagnostic, || {
        text_seeds(&[
            "unknown field `é`\nurl = 'h://me:p@ss@h/p?t=1' # old\nauth = { T0ken = 12 }\nb = ['''c''']",
            "bad \"h://a@b?c\"\n[processors.a]\nb = \"c?#\"\n[[service.headers]]\n'a: b' = 1979-05-27",
        ])
    }),
];

static LISTENER: LazyLock<ListenerConfig> = LazyLock::new(|| {
    let senders = "auth = [{ bearer_token = 't0ken', tenant = 'a' }, \
                   { username = 'me', password = 'pass', tenant = 'b' }]";
    let mut table: BTreeMap<String, ListenerAuth> = toml::from_str(senders).unwrap();
    let context = Context::new(Registry::default().meter(Role::Receiver, "in"), "".as_ref());
    ListenerConfig::new(Purpose::Receiver, None, table.remove("auth"), Headers::default(), &context)
        .unwrap()
});

/// A listener admits only a header with a configured scheme and secret, and gives it that secret's
/// tenant.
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
    let Ok(tenant) = LISTENER.admit(&request) else { return false };
    assert_eq!(Some(&*tenant.unwrap().name), expected);
    true
}

/// Redacting a config keeps its line numbers, keeps the error's position inside the text, and hides
/// a password whatever follows it.
fn diagnostic(bytes: &[u8]) -> bool {
    const SECRET: &str = "hunter2";
    let (cause, rest) = split_first_line(bytes);
    let text = format!("password = '{SECRET}'\n{rest}");
    let offset = |byte: Option<&u8>| text.floor_char_boundary(byte.map_or(0, |&byte| byte.into()));
    let a = offset(bytes.first());
    let b = offset(bytes.last());
    let shown = redact(&text, a.min(b)..a.max(b), &cause);
    assert!(shown.text.get(shown.span).is_some());
    assert_eq!(shown.text.matches('\n').count(), text.matches('\n').count());
    assert_eq!(shown.cause.chars().count(), cause.chars().count());
    assert!(!shown.text.lines().next().unwrap().contains(SECRET));
    toml::de::DeTable::parse(&text).is_ok()
}
