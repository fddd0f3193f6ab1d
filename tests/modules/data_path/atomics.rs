// SPDX-License-Identifier: GPL-2.0

//! Atomic operations, and the right to them.

use crate::{rig::*, *};

fn counter(rig: &Rig, permissions: Permissions, value: u64) -> Result<Region> {
    Ok(Region::builder(&rig.domain, permissions).kernel(buffer_of(&value.to_ne_bytes())?)?)
}

fn value_of(region: &Region) -> Result<u64> {
    let mut bytes = [0; 8];
    region
        .read(0, &mut bytes)
        .map(|()| u64::from_ne_bytes(bytes))
}

#[kunit_tests(ibal_atomics)]
mod tests {
    use super::*;

    #[test]
    fn each_operation_returns_the_old_value() -> Result {
        let rig = Rig::new()?;
        let (queue, region) = (
            rig.loopback()?,
            counter(&rig, Permissions::REMOTE_ATOMIC, u64::MAX)?,
        );
        let (at, pool) = (
            region.extent().remote(),
            MessagePool::builder(&rig.domain, 8).build()?,
        );
        let old = post(&queue, wr::fetch_add(message_of(&pool, &[0; 8])?, at, 3))?;
        assert_eq!((&*old, value_of(&region)?), (&[0xff; 8][..], 2));
        let old = post(&queue, wr::compare_swap(old, at, 7, 8))?;
        assert_eq!((&*old, value_of(&region)?), (&2u64.to_ne_bytes()[..], 2));
        post(&queue, wr::compare_swap(old, at, 2, 1 << 40))?;
        assert_eq!(value_of(&region)?, 1 << 40);
        Ok(())
    }

    #[test]
    fn queues_that_add_at_once_lose_nothing() -> Result {
        let rig = Rig::new()?;
        let region = counter(&rig, Permissions::REMOTE_ATOMIC, 0)?;
        let (domain, at) = (rig.domain.clone(), region.extent().remote());
        in_parallel(2, move |_| {
            let queue = Queue::builder(&domain).loopback(PORT)?;
            (0..20).try_for_each(|_| post(&queue, wr::fetch_add(Buffer::new(8)?, at, 1)).map(drop))
        })?;
        assert_eq!(value_of(&region)?, 40);
        Ok(())
    }

    #[test]
    fn the_atomic_right_and_the_write_right_are_separate() -> Result {
        let rig = Rig::new()?;
        let region = counter(&rig, Permissions::REMOTE_WRITE, 5)?;
        let add = wr::fetch_add(Buffer::new(8)?, region.extent().remote(), 1);
        ensure!(run(&rig.loopback()?, add)?.0.is_err() && value_of(&region)? == 5);

        let region = counter(&rig, Permissions::REMOTE_ATOMIC, 5)?;
        let written = rdma_write(&rig.loopback()?, region.extent().remote(), &[1; 8]);
        ensure!(written.is_err() && value_of(&region)? == 5);
        Ok(())
    }

    #[test]
    fn bad_operands_are_refused() -> Result {
        let rig = Rig::new()?;
        let queue = rig.loopback()?;
        for (len, address) in [(7, 0), (16, 0), (8, 4)] {
            let add = wr::fetch_add(Buffer::new(len)?, Remote { address, ..BAD_KEY }, 1);
            assert_eq!(refusal(&queue, add), Some(EINVAL));
        }
        let unaligned = Storage::new(16)?.slice(4..12)?;
        assert_eq!(
            refusal(&queue, wr::fetch_add(unaligned, BAD_KEY, 1)),
            Some(EINVAL)
        );
        assert!(queue.is_live());
        Ok(())
    }

    #[test]
    fn a_device_without_them_refuses_the_right_and_the_operation() -> Result {
        on_devices(&[env().siw_device(), MOCK_IOMMU], &|rig| {
            let link = rig.link(rig.queue(), &rig.domain)?;
            ensure!(counter(rig, Permissions::REMOTE_ATOMIC, 0).err() == Some(EOPNOTSUPP));
            ensure!(
                refusal(&link.ours, wr::fetch_add(Buffer::new(8)?, BAD_KEY, 1)) == Some(EOPNOTSUPP)
            );
            Ok(())
        })
    }
}
