// SPDX-License-Identifier: GPL-2.0

//! Stories of FMRs and their pools.

use crate::{rig::*, sweeper::*};
use kernel::{dma::DataDirection, error::to_result, page::PAGE_SIZE};

const IOVA: u64 = 0x70_0000_0000;

pub(crate) fn sweep_all() {
    sweep(c"rust_fmrs", c"mock_iommu", fmrs);
    sweep(c"rust_raw_addresses", c"mock_iommu", raw_addresses);
    sweep(c"rust_fmr_pools", c"mock_iommu", fmr_pools);
    sweep(c"rust_fmr_callbacks", c"mock_iommu", callbacks);
}

fn fmr_pages() -> Result<FmrPages> {
    let pages = swept(c"FmrPages::new", c"memory", || {
        FmrPages::new(2, PAGE_SIZE as u32)
    })?;
    let mut bytes = [0; 64];
    swept(c"FmrPages::write", c"none", || pages.write(0, &[FILL; 64]))?;
    swept(c"FmrPages::read", c"none", || pages.read(0, &mut bytes))?;
    ensure!(is_filled(&bytes));
    Ok(pages)
}

fn fmrs(rig: &Rig) -> Result {
    let (pages, queue) = (fmr_pages()?, deep_loopback(rig)?);
    let builder = || Fmr::builder(&rig.domain).max_pages(2).remote_read();
    drop(swept(c"FmrBuilder::build", c"memory alloc_mr", || {
        builder().queue(&queue).build()
    })?);
    let fmr = builder().build()?;
    let mapping = swept(c"Fmr::map", c"map_mr send_wr", || fmr.map(&pages, IOVA))?;
    ensure!(works(rig, mapping.remote())?);
    swept(c"Fmr::unmap", c"send_wr", || fmr.unmap())?;
    ensure!(!works(rig, mapping.remote())?);
    Ok(())
}

/// A page of `mock_iommu`, mapped for DMA as a ULP would that has its own addresses.
struct RawPage {
    address: u64,
    _bytes: Buffer,
}

extern "C" {
    fn sweep_device(name: *const c_char) -> *mut c_void;
    fn ibal_helper_ib_dma_map_single(
        device: *mut c_void,
        cpu: *const u8,
        size: usize,
        direction: c_int,
    ) -> u64;
    fn ibal_helper_ib_dma_mapping_error(device: *mut c_void, address: u64) -> c_int;
    fn ibal_helper_ib_dma_unmap_single(
        device: *mut c_void,
        address: u64,
        size: usize,
        direction: c_int,
    );
}

const TO_DEVICE: c_int = DataDirection::ToDevice as c_int;

impl RawPage {
    fn device() -> *mut c_void {
        // SAFETY: The name is a C string, and a story is running.
        unsafe { sweep_device(c"mock_iommu".as_char_ptr()) }
    }

    fn new() -> Result<Self> {
        let (device, bytes) = (Self::device(), filled(PAGE_SIZE, FILL)?);
        // SAFETY: The device is valid, and `drop` unmaps the bytes before they go.
        let address =
            unsafe { ibal_helper_ib_dma_map_single(device, bytes.as_ptr(), PAGE_SIZE, TO_DEVICE) };
        // SAFETY: The device is valid.
        to_result(unsafe { ibal_helper_ib_dma_mapping_error(device, address) })?;
        Ok(Self {
            address,
            _bytes: bytes,
        })
    }
}

impl Drop for RawPage {
    fn drop(&mut self) {
        // SAFETY: `new` made this mapping.
        unsafe {
            ibal_helper_ib_dma_unmap_single(Self::device(), self.address, PAGE_SIZE, TO_DEVICE)
        }
    }
}

fn raw_addresses(rig: &Rig) -> Result {
    let page = RawPage::new()?;
    let (list, faults) = ([page.address], c"map_mr send_wr");
    let builder = || Fmr::builder(&rig.domain).max_pages(1).remote_read();
    let tell = || {
        let (fmrs, pool) = (
            [builder().build()?, builder().build()?],
            FmrPool::builder(builder()),
        );
        let pool = pool
            .size(2)
            .min(1)
            .dirty_watermark(2)
            .max_age_msecs(NEVER_MS)
            .build()?;
        // SAFETY: The keys only read the page, and go with the domain before it is unmapped.
        let map = |fmr: &Fmr| unsafe { fmr.map_addresses(&list, IOVA) };
        // SAFETY: As above.
        let lease = || unsafe { pool.map_addresses(&list, IOVA) };
        let keys = [
            swept(c"Fmr::map_addresses", faults, || map(&fmrs[0]))?.remote(),
            map(&fmrs[1])?.remote(),
            swept(c"FmrPool::map_addresses", faults, lease)?.remote(),
        ];
        ensure!(works(rig, keys[0])? && works(rig, keys[2])?);
        swept(c"Fmr::unmap_all", c"memory send_wr", || {
            Fmr::unmap_all(&fmrs)
        })?;
        swept(c"FmrPool::flush", c"send_wr", || pool.flush())?;
        for key in keys {
            ensure!(!works(rig, key)?);
        }
        Ok(())
    };
    let told = tell();
    rig.domain.destroy();
    told
}

fn fmr_pools(rig: &Rig) -> Result {
    static FLUSHES: Counter = Counter::new();
    let fmr = || Fmr::builder(&rig.domain).max_pages(2).remote_read();
    // It holds the private queue, whose making another story has.
    let _first = fmr().build()?;
    let (pages, flushes) = (FmrPages::new(2, PAGE_SIZE as u32)?, &FLUSHES);
    flushes.set(0);
    pages.write(0, &[FILL; 64])?;
    let pool = swept(c"FmrPoolBuilder::build", c"memory alloc_mr", || {
        let builder = FmrPool::builder(fmr()).size(1).dirty_watermark(1);
        builder.on_flush(move || _ = flushes.bump()).build()
    })?;
    let lease = swept(c"FmrPool::map", c"map_mr send_wr", || {
        pool.map(&pages, IOVA)
    })?;
    let remote = lease.remote();
    ensure!(works(rig, remote)?);
    // The flush is in the background.
    swept_end(c"FmrLease::drop", c"send_wr", || {
        drop(lease);
        eventually(|| flushes.get() != 0);
    });
    ensure!(flushes.get() != 0 && !works(rig, remote)?);
    Ok(())
}

/// Sweeps a call with a callback, until that has come.
fn awaited<T: Unpin>(
    name: &'static CStr,
    faults: &'static CStr,
    mut start: impl FnMut(Promise<Result<T>>) -> Result,
) -> Result<T> {
    swept_after(name, faults, Pending::new, |(promise, pending)| {
        start(promise)?;
        pending.wait(limit())?
    })
}

fn callbacks(rig: &Rig) -> Result {
    let (page, pages) = (RawPage::new()?, FmrPages::new(1, PAGE_SIZE as u32)?);
    pages.write(0, &[FILL; 64])?;
    let (list, faults) = ([page.address], c"map_mr send_wr");
    let builder = || Fmr::builder(&rig.domain).max_pages(1).remote_read();
    let tell = || {
        let (fmr, pool) = (builder().build()?, FmrPool::builder(builder()).min(2));
        let pool = pool.build()?;
        let owned = awaited(c"Fmr::map_async", faults, |done| {
            fmr.map_async(&pages, IOVA, |mapping| done.keep(mapping))
        })?;
        ensure!(works(rig, owned.remote())?);
        awaited(c"Fmr::unmap_async", c"send_wr", |done| {
            fmr.unmap_async(|unmapped| done.keep(unmapped))
        })?;
        let raw = awaited(c"Fmr::map_addresses_async", faults, |done| {
            // SAFETY: The key only reads the page, and goes with the domain before that does.
            unsafe { fmr.map_addresses_async(&list, IOVA, |mapping| done.keep(mapping)) }
        })?;
        ensure!(works(rig, raw.remote())? && !works(rig, owned.remote())?);

        let first = awaited(c"FmrPool::map_async", faults, |done| {
            pool.map_async(&pages, IOVA, |lease| done.keep(lease))
        })?;
        let second = awaited(c"FmrPool::map_addresses_async", faults, |done| {
            // SAFETY: The key only reads the page, and goes with the domain before that does.
            unsafe { pool.map_addresses_async(&list, IOVA, |lease| done.keep(lease)) }
        })?;
        let (remote, mut first) = (first.remote(), Some(first));
        ensure!(works(rig, remote)? && works(rig, second.remote())?);
        swept(c"FmrLease::release", c"send_wr", || {
            first.take().ok_or(EALREADY)?.release()
        })?;
        ensure!(!works(rig, remote)?);
        Ok(())
    };
    let told = tell();
    rig.domain.destroy();
    told
}
