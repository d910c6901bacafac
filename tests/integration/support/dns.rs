//! A DNS server whose records a test can change while it runs.

use std::net::UdpSocket;
use std::sync::Arc;
use std::time::Duration;

use hickory_resolver::proto::op::{Message, ResponseCode};
use hickory_resolver::proto::rr::{RData, Record};
use parking_lot::Mutex;

/// Starts a DNS server and returns its address. The server answers every query from `zone`, which
/// holds records or an error code, and stops when the test drops `zone`.
pub(crate) fn name_server(zone: &Arc<Mutex<Result<Vec<RData>, ResponseCode>>>) -> String {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let zone = Arc::downgrade(zone);
    let address = socket.local_addr().unwrap().to_string();
    socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    std::thread::spawn(move || {
        let mut buffer = [0; 1500];
        while let Some(zone) = zone.upgrade() {
            let Ok((length, client)) = socket.recv_from(&mut buffer) else { continue };
            let mut message = Message::from_vec(&buffer[..length]).unwrap().into_response();
            let question = message.queries[0].clone();
            match zone.lock().clone() {
                Ok(mut records) => {
                    records.retain(|record| record.record_type() == question.query_type());
                    let record = |data| Record::from_rdata(question.name().clone(), 3600, data);
                    message.add_answers(records.into_iter().map(record));
                }
                Err(code) => message.metadata.response_code = code,
            }
            socket.send_to(&message.to_vec().unwrap(), client).unwrap();
        }
    });
    address
}
