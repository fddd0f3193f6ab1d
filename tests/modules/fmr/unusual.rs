// SPDX-License-Identifier: GPL-2.0

//! Large pages, raw addresses, and a key that cannot be killed.

use super::*;
use kernel::str::CString;

const LARGE: usize = 64 << 10;

extern "C" {
    fn ibal_mock_keep_next_mr();
    fn ibal_mock_free_kept_mr() -> c_int;
}

/// Runs `test` in a domain on the device with that name.
fn on(name: &CStr, test: impl Fn(&Domain) -> Result) -> Result {
    let client = open()?;
    let is_it =
        |device: &_| CString::try_from_fmt(fmt!("{}", device)).is_ok_and(|its| *its == *name);
    let device = client.devices().find(is_it).ok_or(ENODEV)?;
    let outcome = test(&Domain::new(&device)?);
    client.close();
    outcome
}

fn large_pages_hold_their_bytes(domain: &Domain) -> Result {
    let (pages, peer) = (FmrPages::new(2, LARGE as u32)?, Peer::new(domain)?);
    let fmr = writable(domain).page_size(LARGE as u32).build()?;
    ensure!(fmr.map(&pages, ADDRESS + PAGE_SIZE as u64) == Err(EINVAL));
    ensure!(fmr.map(&pages_of(1, 0)?, ADDRESS) == Err(EINVAL));
    let mapping = fmr.map(&pages, ADDRESS)?;
    ensure!(mapping.size == 2 * LARGE as u64);
    let mut seen = [0; 6];
    peer.write(at(mapping.remote(), LARGE - 3), b"across")?;
    pages.read(LARGE - 3, &mut seen)?;
    ensure!(seen == *b"across");
    pages.write(2 * LARGE - 3, b"end")?;
    ensure!(*peer.read(at(mapping.remote(), 2 * LARGE - 3), 3)? == *b"end");
    ensure!(first_byte(domain, at(mapping.remote(), 2 * LARGE)) == Err(EACCES));
    fmr.unmap()?;
    ensure!(first_byte(domain, mapping.remote()) == Err(EACCES));
    Ok(())
}

/// rxe's DMA addresses are virtual ones.
fn raw_addresses_map_in_their_order(domain: &Domain) -> Result {
    let mut bytes = Buffer::new(4 * PAGE_SIZE)?;
    for (index, page) in bytes.chunks_mut(PAGE_SIZE).enumerate() {
        page.fill(index as u8);
    }
    let page = |index: usize| (bytes.as_ptr().addr() + index * PAGE_SIZE) as u64;
    let list = [page(3), page(1)];
    let readable = || Fmr::builder(domain).max_pages(2).remote_read();
    let pool = FmrPool::builder(readable()).min(1).cache(true);
    let (fmr, pool) = (
        readable().build()?,
        pool.max_age_msecs(AN_HOUR_MSECS).build()?,
    );
    let test = || {
        // SAFETY: The keys only read `bytes`, and are dead before that is dropped.
        let (misaligned, single, first, second) = unsafe {
            (
                fmr.map_addresses(&[page(0) + 8], ADDRESS),
                fmr.map_addresses(&list, ADDRESS)?.remote(),
                pool.map_addresses(&list, ADDRESS)?.remote(),
                pool.map_addresses(&list, ADDRESS)?.remote(),
            )
        };
        ensure!(misaligned == Err(EINVAL) && first == second);
        for key in [single, first] {
            ensure!(*Peer::new(domain)?.read(at(key, PAGE_SIZE - 1), 2)? == [3, 1]);
        }
        fmr.unmap()?;
        pool.flush()?;
        ensure!([single, first].map(|key| first_byte(domain, key)) == [Err(EACCES); 2]);
        Ok(())
    };
    let outcome = test();
    fmr.destroy();
    pool.destroy();
    outcome
}

/// KASAN watches the pages, and the mock provider their mapping.
fn an_unkillable_key_keeps_its_pages(domain: &Domain) -> Result {
    let (pages, fmr) = (pages_of(1, 8)?, writable(domain).max_maps(1).build()?);
    let remote = fmr.map(&pages, ADDRESS)?.remote();
    // SAFETY: It only sets a counter.
    unsafe { ibal_mock_keep_next_mr() };
    ensure!(fmr.map(&pages_of(1, 0)?, ADDRESS) == Err(ENOTRECOVERABLE));
    ensure!(pages.read(0, &mut [0]) == Err(ENOTRECOVERABLE));
    ensure!(fmr.map(&pages, ADDRESS) == Err(ENOTRECOVERABLE));
    drop(pages);
    ensure!(first_byte(domain, fmr.map(&pages_of(1, 5)?, ADDRESS)?.remote()) == Ok(5));
    fmr.destroy();
    ensure!(first_byte(domain, remote) == Ok(8));
    // SAFETY: ibal has given the MR up, and the domain is still there.
    ensure!(unsafe { ibal_mock_free_kept_mr() } == 0);
    Ok(())
}

#[kunit_tests(ibal_fmr_rust_unusual)]
mod tests {
    use super::*;

    #[test]
    fn pages_may_be_larger_than_the_cpus() -> Result {
        on(c"rxe0", large_pages_hold_their_bytes)?;
        on(c"mock_iommu", large_pages_hold_their_bytes)
    }

    #[test]
    fn the_caller_may_bring_dma_addresses() -> Result {
        on(c"rxe0", raw_addresses_map_in_their_order)
    }

    #[test]
    fn pages_are_never_freed_under_a_key_that_lives_on() -> Result {
        on(c"mock_iommu", an_unkillable_key_keeps_its_pages)
    }
}
