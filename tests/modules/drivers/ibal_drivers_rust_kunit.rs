// SPDX-License-Identifier: GPL-2.0

//! ibal's own queues under the personalities of the mock, which warns of what a driver would not do.

#[path = "../common/rig.rs"]
mod rig;

use kernel::page::PAGE_SIZE;
use rig::*;

test_module!(
    "ibal_drivers_rust_kunit",
    "Tests of ibal's queues under the ways of real drivers"
);

fn impersonate(name: *const c_char) -> Result {
    type Impersonate = extern "C" fn(*const c_char) -> c_int;
    // SAFETY: That is the function's type.
    let errno = unsafe { with_mock(c"ibal_mock_impersonate", |call: Impersonate| call(name)) };
    kernel::error::to_result(errno.unwrap_or(0))
}

fn as_driver(name: &CStr, test: impl Fn(&Rig) -> Result) -> Result {
    impersonate(name.as_char_ptr())?;
    on_devices(&[MOCK_IOMMU], &test).and(impersonate(core::ptr::null()))
}

fn region(rig: &Rig, fill: u8) -> Result<Region> {
    let rights = Permissions::REMOTE_READ | Permissions::LOCAL_WRITE;
    Ok(Region::builder(&rig.domain, rights).kernel(filled(2 * PAGE_SIZE, fill)?)?)
}

/// The second round has the first one's key to invalidate.
fn lkeys_work(rig: &Rig) -> Result {
    let (queue, source, sink) = (
        rig.queue().send_depth(8).loopback(PORT)?,
        region(rig, 7)?,
        region(rig, 0)?,
    );
    let (pool, from) = (
        FastRegPool::builder(&rig.domain).max(1).build()?,
        source.extent().remote(),
    );
    for _ in 0..2 {
        let mapped = pool.get(1)?.map(Buffer::new(64)?, Access::ReadInto)?;
        ensure!(*wait(|done| queue.read_into(mapped, from, |data| done.keep(data)))?? == [7; 64]);
    }
    let mut bytes = [0; 4];
    wait(|done| queue.read_registered(sink.clone(), 6..8, from, |read, _| done.keep(read)))??;
    sink.read(5, &mut bytes)?;
    ensure!(bytes == [0, 7, 7, 0]);
    Ok(())
}

fn read_nothing(rig: &Rig) -> Result {
    let (queue, memory) = (rig.loopback()?, region(rig, 0)?);
    let from = memory.extent().remote();
    let read = wait(|done| queue.read_registered(memory, 0..0, from, |read, _| done.keep(read)));
    let no_pages = KVec::<kernel::page::Page>::new();
    let plain = wait(|done| queue.post(wr::read(no_pages, from), |read, _| done.keep(read)));
    ensure!(queue.is_live() && plain == read);
    read?
}

#[kunit_tests(ibal_drivers_rust)]
mod tests {
    use super::*;

    #[test]
    fn registered_memory_works_locally() -> Result {
        for name in [
            c"plain",
            c"grh",
            c"hfi1",
            c"ocrdma",
            c"qedr",
            c"small_pages",
        ] {
            as_driver(name, lkeys_work)?;
        }
        Ok(())
    }

    #[test]
    fn an_empty_read_works_or_is_refused() -> Result {
        as_driver(c"plain", read_nothing)?;
        for name in [c"erdma", c"hfi1", c"unknown"] {
            assert_eq!(as_driver(name, read_nothing), Err(EOPNOTSUPP));
        }
        assert_eq!(
            on_devices(&[env().siw_device()], &|rig| {
                let link = rig.link(rig.queue(), &rig.domain)?;
                let memory =
                    Region::builder(&rig.domain, Permissions::REMOTE_WRITE).queue(&link.ours);
                let memory = memory.kernel(Buffer::new(8)?)?;
                let from = memory.extent().remote();
                let refused = link.ours.read_registered(memory, 0..0, from, |_, _| ());
                ensure!(refused.err().map(Error::from) == Some(EOPNOTSUPP));
                ensure!(carries(&link.ours, &link.peer, b"still live")?);
                Ok(())
            }),
            Ok(())
        );
        Ok(())
    }

    #[test]
    fn fmr_pages_work_on_a_device_with_only_smaller_ones() -> Result {
        as_driver(c"small_pages", |rig| {
            let (pages, queue) = (FmrPages::new(2, PAGE_SIZE as u32)?, rig.loopback()?);
            pages.write(PAGE_SIZE - 2, b"ping")?;
            let fmr = Fmr::builder(&rig.domain).remote_read().build()?;
            let rkey = fmr.map(&pages, 0)?.rkey;
            let address = PAGE_SIZE as u64 - 2;
            ensure!(*rdma_read(&queue, Remote { address, rkey }, 4)? == *b"ping");
            Ok(())
        })
    }

    #[test]
    fn nothing_goes_inline_where_the_driver_ignores_that() -> Result {
        as_driver(c"hns", |rig| {
            let queue = rig.queue().max_inline(64).loopback(PORT)?;
            let mut message = MessagePool::builder(&rig.domain, 16).build()?.get()?;
            message.extend_from_slice(b"ping")?;
            let arrival = receive(&queue, 16)?;
            queue.post(wr::send(message), |_, _| ())?;
            ensure!(*arrival.wait(limit())?? == *b"ping");
            Ok(())
        })
    }

    #[test]
    fn a_datagram_queue_that_cannot_work_is_refused() -> Result {
        let open = |rig: &Rig| rig.queue().datagram(PORT, QKEY).map(drop);
        assert_eq!(as_driver(c"qedr", open), Err(EOPNOTSUPP));
        as_driver(c"grh", |rig| {
            let mut path = rig.path()?;
            Address::new(&rig.domain, &path)?;
            path.gid = None;
            ensure!(Address::new(&rig.domain, &path).err() == Some(EINVAL));
            open(rig)
        })
    }
}
