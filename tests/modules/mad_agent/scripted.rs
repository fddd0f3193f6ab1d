// SPDX-License-Identifier: GPL-2.0

//! An agent against a UD queue that loses, repeats and reorders RMPP packets.

use crate::*;

const QP1_QKEY: u32 = 0x8001_0000;
const GRH: usize = 40;
const ROOM: usize = 256 - HEADERS;

/// A MAD without RMPP.
const SINGLE: u8 = 0;
const DATA: u8 = 1;
const ACK: u8 = 2;
const STOP: u8 = 3;
const ABORT: u8 = 4;

struct Script {
    queue: Queue,
    address: Address,
    packets: Mailbox<Buffer>,
    oui: u32,
    tid: u64,
}

impl Script {
    fn new(fx: &Fixture) -> Result<Self> {
        let queue = Queue::builder(&fx.domain).send_depth(32).recv_depth(32);
        let script = Self {
            queue: queue.datagram(PORT, QP1_QKEY)?,
            address: Address::new(&fx.domain, &fx.peer.path)?,
            packets: Mailbox::new()?,
            oui: fx.oui,
            tid: 1,
        };
        (0..32).try_for_each(|_| script.post_receive())?;
        Ok(script)
    }

    fn post_receive(&self) -> Result {
        let (buffer, post) = (Buffer::new(GRH + 256)?, self.packets.sender());
        Ok(self.queue.recv(buffer, move |_, buffer| post(buffer))?)
    }

    fn put(&self, method: u8, kind: u8, flags: u8, number: u32, word: u32) -> Result {
        let mut buffer = Buffer::new(256)?;
        MadHeader::of_mut(&mut buffer)?
            .set_base_version(1)
            .set_class(CLASS)
            .set_class_version(1)
            .set_method(method)
            .set_transaction_id(self.tid);
        RmppHeader::of_mut(&mut buffer)?
            .set_version(1)
            .set_packet_type(kind)
            .set_flags(1 | flags)
            .set_segment(number)
            .set_length_or_window(word);
        VendorHeader::of_mut(&mut buffer)?.set_oui(self.oui);
        for (index, byte) in buffer.iter_mut().skip(HEADERS).enumerate() {
            *byte = pattern(number.saturating_sub(1) as usize * ROOM + index);
        }
        let to = Destination {
            address: &self.address,
            queue: 1,
            qkey: QP1_QKEY,
        };
        Ok(self.queue.send_to(buffer, &to, |_, _| ())?)
    }

    /// Sends a segment of a request. `last` is the data in the last segment.
    fn segment(&self, number: u32, last: Option<u32>) -> Result {
        let flags = if number == 1 { 2 } else { 0 } | last.map_or(0, |_| 4);
        self.put(GET, DATA, flags, number, last.map_or(0, |len| len + 4))
    }

    fn ack(&self, number: u32, window: u32) -> Result {
        self.put(0x81, ACK, 0, number, window)
    }

    /// The next packet's type, and its segment number or, if it ends the transfer, its status.
    fn get(&mut self) -> Result<(u8, u32)> {
        let packet = self.packets.take()?;
        self.post_receive()?;
        self.tid = MadHeader::of(&packet[GRH..])?.transaction_id();
        let header = RmppHeader::of(&packet[GRH..])?;
        Ok(match header.packet_type() {
            kind @ (DATA | ACK) => (kind, header.segment()),
            kind => (kind, header.status().into()),
        })
    }

    /// Waits for segment `wanted`. Only those in `repeats` may come before it.
    fn await_segment(&mut self, wanted: u32, repeats: &[u32]) -> Result {
        loop {
            let (kind, number) = self.get()?;
            ensure!(kind == DATA && (number == wanted || repeats.contains(&number)));
            if number == wanted {
                return Ok(());
            }
        }
    }
}

#[kunit_tests(ibal_agent_scripted)]
mod tests {
    use super::*;

    #[test]
    fn disorder_and_repeats_give_one_element() -> Result {
        let fx = Fixture::new()?;
        let (_server, requests) = fx.listener()?;
        let mut script = Script::new(&fx)?;
        script.segment(1, None)?;
        assert_eq!(script.get()?, (ACK, 1));
        for number in [3, 2, 2] {
            script.segment(number, None)?;
        }
        assert_eq!(script.get()?, (ACK, 2));
        script.segment(3, None)?;
        for _ in 0..2 {
            script.segment(4, Some(7))?;
            assert_eq!(script.get()?, (ACK, 4));
        }
        assert!(follows_pattern(&requests.take()?.0, HEADERS + 3 * ROOM + 7));
        assert!(fx.settles());
        Ok(())
    }

    #[test]
    fn a_transfer_is_held_to_max_size_and_to_its_stated_length() -> Result {
        let fx = Fixture::new()?;
        let _server = fx.agent().max_size(700).serve(&[GET], |_, _| None)?;
        let mut script = Script::new(&fx)?;
        for number in 1..=4 {
            script.segment(number, None)?;
        }
        assert_eq!((script.get()?, script.get()?), ((ACK, 1), (STOP, 1)));
        script.put(GET, DATA, 2, 1, 300)?;
        script.segment(2, Some(77))?;
        assert_eq!((script.get()?, script.get()?), ((ACK, 1), (ABORT, 119)));
        assert!(fx.settles());
        Ok(())
    }

    #[test]
    fn a_length_that_no_transfer_can_have_ends_it() -> Result {
        let fx = Fixture::new()?;
        let _server = fx.agent().max_size(700).serve(&[GET], |_, _| None)?;
        let mut script = Script::new(&fx)?;
        const FIRST: u8 = 2;
        const ONLY: u8 = FIRST | 4;
        for (flags, length, answer) in [
            (ONLY, 0, (ABORT, 119)),
            (ONLY, 3, (ABORT, 119)),
            (ONLY, u32::MAX, (ABORT, 119)),
            (FIRST, 3, (ABORT, 119)),
            (FIRST, u32::MAX, (STOP, 1)),
        ] {
            script.tid += 1;
            script.put(GET, DATA, flags, 1, length)?;
            assert_eq!(script.get()?, answer);
        }
        assert!(fx.settles());
        Ok(())
    }

    #[test]
    fn an_agent_that_goes_stops_its_senders() -> Result {
        let fx = Fixture::new()?;
        let (server, _requests) = fx.listener()?;
        let mut script = Script::new(&fx)?;
        script.segment(1, None)?;
        assert_eq!((script.get()?, fx.key.outstanding()), ((ACK, 1), 1));
        server.destroy();
        assert_eq!((script.get()?, fx.key.outstanding()), ((STOP, 1), 0));
        Ok(())
    }

    #[test]
    fn a_sender_repeats_nothing_before_its_time_out() -> Result {
        need_ip6!();
        let mut fx = Fixture::new()?;
        let mut script = Script::new(&fx)?;
        fx.peer.queue = script.queue.number();
        let client = fx.agent().build()?;
        fx.ask(&client, GET, HEADERS + 4 * ROOM, no_retry())?;
        assert_eq!(script.get()?, (DATA, 1));
        script.ack(1, 3)?;
        assert_eq!((script.get()?, script.get()?), ((DATA, 2), (DATA, 3)));
        script.ack(3, u32::MAX)?;
        assert_eq!(script.get()?, (DATA, 4));
        script.ack(4, u32::MAX)?;
        assert_eq!(script.get()?, (ACK, 0));
        script.put(0x81, DATA, 2 | 4, 1, 14)?;
        assert!(follows_pattern(&fx.responses.take()??, HEADERS + 10));
        Ok(())
    }

    /// The time-out may pass any number of times at any step. Only segments without an ACK repeat.
    #[test]
    fn a_sender_keeps_to_the_window_and_repeats_what_was_lost() -> Result {
        need_ip6!();
        let mut fx = Fixture::new()?;
        let mut script = Script::new(&fx)?;
        fx.peer.queue = script.queue.number();
        let client = fx.agent().build()?;
        fx.ask(&client, GET, HEADERS + 4 * ROOM, retry_every(100))?;
        script.await_segment(1, &[])?;
        script.ack(1, 3)?;
        script.await_segment(2, &[1, 3])?;
        for (wanted, repeat) in [(3, 2), (2, 3), (3, 2)] {
            script.await_segment(wanted, &[repeat])?;
        }
        script.ack(3, u32::MAX)?;
        script.await_segment(4, &[2, 3])?;
        script.ack(4, u32::MAX)?;
        script.put(0x81, DATA, 2 | 4, 1, 14)?;
        assert!(follows_pattern(&fx.responses.take()??, HEADERS + 10));
        Ok(())
    }

    #[test]
    fn a_retry_gets_the_lost_response_again() -> Result {
        let (fx, calls) = (Fixture::new()?, Mailbox::new()?);
        let called = calls.sender();
        let _server = fx.agent().serve(&[GET], move |mut mad, _| {
            called(());
            mad.resize(256).ok().map(|()| mad)
        })?;
        let mut script = Script::new(&fx)?;
        script.segment(1, None)?;
        assert_eq!(script.get()?, (ACK, 1));
        // The first try, and retries from the last segment and from the first.
        for (number, last) in [(2, Some(7)), (2, Some(7)), (1, None)] {
            script.segment(number, last)?;
            assert_eq!((script.get()?, script.get()?), ((ACK, 2), (SINGLE, 0)));
        }
        assert_eq!(calls.count(), 1);
        Ok(())
    }

    #[test]
    fn a_request_starts_again_for_a_peer_that_has_forgotten_it() -> Result {
        need_ip6!();
        let mut fx = Fixture::new()?;
        let mut script = Script::new(&fx)?;
        fx.peer.queue = script.queue.number();
        let client = fx.agent().build()?;
        fx.ask(&client, GET, HEADERS + 2 * ROOM, retry_every(200))?;
        script.await_segment(1, &[])?;
        let tid = script.tid;
        script.ack(1, 2)?;
        script.await_segment(2, &[1])?;
        script.ack(2, 2)?;
        let mut next = script.get()?;
        while next == (DATA, 2) {
            next = script.get()?;
        }
        assert_eq!(
            (next, script.get()?, script.tid),
            ((ACK, 0), (DATA, 1), tid)
        );

        script.ack(1, 2)?;
        script.await_segment(2, &[1])?;
        script.put(0x81, DATA, 2 | 4, 1, 14)?;
        assert!(follows_pattern(&fx.responses.take()??, HEADERS + 10));
        Ok(())
    }

    #[test]
    fn the_response_to_a_retry_replaces_a_partial_one() -> Result {
        need_ip6!();
        let mut fx = Fixture::new()?;
        let mut script = Script::new(&fx)?;
        fx.peer.queue = script.queue.number();
        let client = fx.agent().build()?;
        fx.ask(&client, GET, 256, retry_every(100))?;
        script.get()?;
        // The first response promises three segments, and the second has two.
        script.put(0x81, DATA, 2, 1, 3 * 220)?;
        while script.get()? != (ACK, 1) {}
        while script.get()? != (SINGLE, 0) {}
        script.put(0x81, DATA, 2, 1, 220 + 14)?;
        script.put(0x81, DATA, 4, 2, 14)?;
        assert!(follows_pattern(&fx.responses.take()??, HEADERS + ROOM + 10));
        Ok(())
    }

    #[test]
    fn an_impossible_ack_aborts_the_send() -> Result {
        need_ip6!();
        let mut fx = Fixture::new()?;
        let mut script = Script::new(&fx)?;
        fx.peer.queue = script.queue.number();
        let client = fx.agent().build()?;
        for (number, window, status) in [(2, 9, 123), (1, 0, 122)] {
            fx.ask(&client, GET, 1000, no_retry())?;
            assert_eq!(script.get()?, (DATA, 1));
            script.ack(number, window)?;
            assert_eq!(script.get()?, (ABORT, status));
            assert_eq!(fx.next_error()?, Some(EPROTO));
        }
        Ok(())
    }
}
