// SPDX-License-Identifier: GPL-2.0

//! Tests of MAD pools, header views and endpoints, through the public Rust API.

#[path = "../common/rig.rs"]
mod rig;

use rig::*;

test_module!("ibal_mad_rust_kunit", "Tests of ibal's MAD pools in Rust");

/// A key for a pool of exactly `size` elements, and the client that it goes with.
fn key_with(size: u32) -> Result<(Client, PoolKey)> {
    let Rig { client, domain, .. } = Rig::new()?;
    let pool = MadPool::builder(&client).min(size).max(size).build()?;
    let key = PoolKey::new(&pool, &domain)?;
    Ok((client, key))
}

fn random_headers(state: &mut u64) -> [u8; 40] {
    core::array::from_fn(|_| {
        *state ^= *state << 13;
        *state ^= *state >> 7;
        *state ^= *state << 17;
        (*state >> 32) as u8
    })
}

/// Each field of the three headers, by its first bit and width in the InfiniBand specification.
type Field = (
    usize,
    usize,
    fn(&[u8]) -> Result<u64>,
    fn(&mut [u8], u64) -> Result,
);

macro_rules! field {
    ($first:literal, $width:literal, $view:ident, $get:ident, $set:ident, $type:ty) => {
        (
            $first,
            $width,
            |mad| Ok($view::of(mad)?.$get().into()),
            |mad, value| {
                $view::of_mut(mad)?.$set(value as $type);
                Ok(())
            },
        )
    };
}

#[allow(clippy::useless_conversion)]
const FIELDS: [Field; 17] = [
    field!(0, 8, MadHeader, base_version, set_base_version, u8),
    field!(8, 8, MadHeader, class, set_class, u8),
    field!(16, 8, MadHeader, class_version, set_class_version, u8),
    field!(24, 8, MadHeader, method, set_method, u8),
    field!(32, 16, MadHeader, status, set_status, u16),
    field!(48, 16, MadHeader, class_specific, set_class_specific, u16),
    field!(64, 64, MadHeader, transaction_id, set_transaction_id, u64),
    field!(128, 16, MadHeader, attribute_id, set_attribute_id, u16),
    field!(
        160,
        32,
        MadHeader,
        attribute_modifier,
        set_attribute_modifier,
        u32
    ),
    field!(192, 8, RmppHeader, version, set_version, u8),
    field!(200, 8, RmppHeader, packet_type, set_packet_type, u8),
    field!(208, 5, RmppHeader, response_time, set_response_time, u8),
    field!(213, 3, RmppHeader, flags, set_flags, u8),
    field!(216, 8, RmppHeader, status, set_status, u8),
    field!(224, 32, RmppHeader, segment, set_segment, u32),
    field!(
        256,
        32,
        RmppHeader,
        length_or_window,
        set_length_or_window,
        u32
    ),
    field!(296, 24, VendorHeader, oui, set_oui, u32),
];

fn bit(bytes: &[u8], index: usize) -> u64 {
    u64::from(bytes[index / 8] >> (7 - index % 8) & 1)
}

#[kunit_tests(ibal_mad_rust)]
mod tests {
    use super::*;

    #[test]
    fn views_touch_exactly_their_bits() -> Result {
        let mut seed = 0x1ba1;
        for _ in 0..20 {
            for (first, width, get, set) in FIELDS {
                let bits = first..first + width;
                let model = |mad: &[u8]| bits.clone().fold(0, |sum, at| sum << 1 | bit(mad, at));
                let before = random_headers(&mut seed);
                assert_eq!(get(&before)?, model(&before));

                let mut after = before;
                set(&mut after, seed)?;
                assert_eq!(model(&after), seed & u64::MAX >> (64 - width));
                assert!(
                    (0..320).all(|at| bits.contains(&at) || bit(&after, at) == bit(&before, at))
                );
            }
        }
        Ok(())
    }

    #[test]
    fn views_refuse_short_mads() {
        let mad = [0; 40];
        for len in 0..=40 {
            assert_eq!(MadHeader::of(&mad[..len]).is_ok(), len >= 24);
            assert_eq!(RmppHeader::of(&mad[..len]).is_ok(), len >= 36);
            assert_eq!(VendorHeader::of(&mad[..len]).is_ok(), len >= 40);
        }
    }

    #[test]
    fn an_element_comes_back_blank() -> Result {
        let (client, key) = key_with(1)?;
        let mut mad = key.get()?;
        mad.bytes_mut().fill(0xff);
        mad.resize(1000)?;
        mad.info_mut().context = 7;
        assert_eq!(key.get().err(), Some(EAGAIN));
        let waited = key.get_wait(Some(Delta::from_millis(1)));
        assert_eq!(waited.err(), Some(ETIMEDOUT));
        drop(mad);

        let mad = key.get_wait(limit())?;
        assert_eq!(mad.bytes(), [0; 256]);
        assert_eq!(*mad.info(), MadInfo::default());
        client.close();
        Ok(())
    }

    #[test]
    fn a_long_chain_returns_at_once() -> Result {
        let (client, key) = key_with(10_000)?;
        let mut chain = None;
        while let Ok(mut mad) = key.get() {
            *mad.next_mut() = chain;
            chain = Some(mad);
        }
        assert_eq!(key.outstanding(), 10_000);
        assert_eq!(key.try_destroy(), Err(EBUSY));
        drop(chain);
        assert_eq!(key.try_destroy(), Ok(()));
        client.close();
        Ok(())
    }

    #[test]
    fn an_element_outlives_its_client() -> Result {
        let (client, key) = key_with(2)?;
        let mut mad = key.get()?;
        mad.bytes_mut().fill(0x5a);
        client.close();
        assert!(!key.is_live());
        assert_eq!(key.get().err(), Some(ENODEV));
        drop(key);
        assert_eq!(mad.bytes(), [0x5a; 256]);
        Ok(())
    }

    #[test]
    fn a_key_with_an_element_out_goes_without_stopping_a_queue() -> Result {
        let rig = Rig::new()?;
        let (key, queue) = (rig.pool_key()?, rig.loopback()?);
        let _mad = key.get()?;
        key.destroy();
        assert!(carries(&queue, &queue, b"still here")?);
        rig.client.close();
        Ok(())
    }

    #[test]
    fn an_endpoint_drops_bad_datagrams_and_answers_good_ones() -> Result {
        on_device_and_mocks(|rig| {
            let domain = Domain::shared(&rig.device)?;
            let key = PoolKey::new(&MadPool::builder(&rig.client).build()?, &domain)?;
            let echo = MadEndpoint::builder(&key, PORT, QKEY).recv_depth(4);
            let echo = echo.open(|endpoint, mut mad| {
                mad.info_mut().remote_qkey = QKEY;
                if let Ok(sender) = endpoint.sender_of(&mad) {
                    let _ = endpoint.send(mad, &sender, |_, _| ());
                }
            })?;

            let peer = Queue::builder(&domain).datagram(PORT, QKEY)?;
            let (answer, address) = (receive(&peer, 296)?, Address::new(&domain, &rig.path()?)?);
            // Short, of the wrong version, and then right.
            for (len, version, id) in [(24, 1, 1), (256, 9, 2), (256, 1, 3)] {
                let mut datagram = Buffer::new(len)?;
                MadHeader::of_mut(&mut datagram)?
                    .set_base_version(version)
                    .set_transaction_id(id);
                peer.send_to(datagram, &destination(&address, echo.number()), |_, _| ())?;
            }
            ensure!(MadHeader::of(&answer.wait(limit())??[40..])?.transaction_id() == 3);
            Ok(())
        })
    }
}
