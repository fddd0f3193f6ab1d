// SPDX-License-Identifier: GPL-2.0

//! The pins for MADs.

use crate::names::*;

implements! { Mad => Sized + Send + Sync + Unpin }
constant! { Mad::MAX_SIZE => usize }
function! { Mad::grh => fn(&Mad) -> &[u8; 40] }
function! { Mad::bytes => fn(&Mad) -> &[u8] }
function! { Mad::bytes_mut => fn(&mut Mad) -> &mut [u8] }
function! { Mad::resize => fn(&mut Mad, usize) -> Result }
function! { Mad::info => fn(&Mad) -> &MadInfo }
function! { Mad::info_mut => fn(&mut Mad) -> &mut MadInfo }
function! { Mad::next => fn(&Mad) -> Option<&Mad> }
function! { Mad::next_mut => fn(&mut Mad) -> &mut Option<Mad> }

implements! { MadAgent => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! {
    for ['a] MadAgent::builder => fn(&'a Device, u32, &'a PoolKey, u8) -> MadAgentBuilder<'a>
}
function! {
    for [A: FnOnce(Result, Mad) + Send + 'static] as [fn(Result, Mad)]
    MadAgent::send => fn(&MadAgent, Mad, &MadPeer, Retry, A) -> Result<SendId, Refused<Mad>>
}
function! {
    for [A: FnOnce(Result<Mad>, Mad) + Send + 'static] as [fn(Result<Mad>, Mad)]
    MadAgent::request => fn(&MadAgent, Mad, &MadPeer, Retry, A) -> Result<SendId, Refused<Mad>>
}
function! { MadAgent::cancel => fn(&MadAgent, SendId) -> Result }
function! { MadAgent::delay => fn(&MadAgent, SendId, Delta) -> Result }

implements! { for ['a] MadAgentBuilder<'a> => Sized + Send + Sync + Unpin }
function! {
    for ['a] MadAgentBuilder::<'a>::version => fn(MadAgentBuilder<'a>, u8) -> MadAgentBuilder<'a>
}
function! {
    for ['a] MadAgentBuilder::<'a>::oui => fn(MadAgentBuilder<'a>, u32) -> MadAgentBuilder<'a>
}
function! {
    for ['a] MadAgentBuilder::<'a>::max_sends => fn(MadAgentBuilder<'a>, u32) -> MadAgentBuilder<'a>
}
function! {
    for ['a]
    MadAgentBuilder::<'a>::max_transfers => fn(MadAgentBuilder<'a>, u32) -> MadAgentBuilder<'a>
}
function! {
    for ['a]
    MadAgentBuilder::<'a>::max_size => fn(MadAgentBuilder<'a>, usize) -> MadAgentBuilder<'a>
}
function! { for ['a] MadAgentBuilder::<'a>::build => fn(MadAgentBuilder<'a>) -> Result<MadAgent> }
function! {
    for ['a, A: FnMut(Mad, &MadPeer) -> Option<Mad> + Send + 'static] as [fn(Mad, &MadPeer) ->
        Option<Mad>]
    MadAgentBuilder::<'a>::serve => fn(MadAgentBuilder<'a>, &[u8], A) -> Result<MadAgent>
}
function! {
    for ['a] MadAgentBuilder::<'a>::pkey => fn(MadAgentBuilder<'a>, u16) -> MadAgentBuilder<'a>
}

implements! { MadEndpoint => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! { MadEndpoint::builder => fn(&PoolKey, u32, u32) -> MadEndpointBuilder<'_> }
function! { MadEndpoint::number => fn(&MadEndpoint) -> u32 }
function! { MadEndpoint::sender_of => fn(&MadEndpoint, &Mad) -> Result<Address> }
function! {
    for [A: FnOnce(Result, Mad) + Send + 'static] as [fn(Result, Mad)]
    MadEndpoint::send => fn(&MadEndpoint, Mad, &Address, A) -> Result<(), Refused<Mad>>
}

implements! { for ['a] MadEndpointBuilder<'a> => Sized + Send + Sync + Unpin }
function! {
    for ['a]
    MadEndpointBuilder::<'a>::send_depth => fn(MadEndpointBuilder<'a>, u32) ->
        MadEndpointBuilder<'a>
}
function! {
    for ['a]
    MadEndpointBuilder::<'a>::recv_depth => fn(MadEndpointBuilder<'a>, u32) ->
        MadEndpointBuilder<'a>
}
function! {
    for ['a, A: Fn(&MadEndpoint, Mad) + Send + Sync + 'static] as [fn(&MadEndpoint, Mad)]
    MadEndpointBuilder::<'a>::open => fn(MadEndpointBuilder<'a>, A) -> Result<MadEndpoint>
}
function! {
    for ['a] MadEndpointBuilder::<'a>::pkey => fn(MadEndpointBuilder<'a>, u16) -> MadEndpointBuilder<'a>
}

implements! { MadHeader => Sized + Send + Sync + Unpin + Clone }
function! { MadHeader::of => fn(&[u8]) -> Result<&MadHeader> }
function! { MadHeader::of_mut => fn(&mut [u8]) -> Result<&mut MadHeader> }
function! { MadHeader::base_version => fn(&MadHeader) -> u8 }
function! { MadHeader::set_base_version => fn(&mut MadHeader, u8) -> &mut MadHeader }
function! { MadHeader::class => fn(&MadHeader) -> u8 }
function! { MadHeader::set_class => fn(&mut MadHeader, u8) -> &mut MadHeader }
function! { MadHeader::class_version => fn(&MadHeader) -> u8 }
function! { MadHeader::set_class_version => fn(&mut MadHeader, u8) -> &mut MadHeader }
function! { MadHeader::method => fn(&MadHeader) -> u8 }
function! { MadHeader::set_method => fn(&mut MadHeader, u8) -> &mut MadHeader }
function! { MadHeader::status => fn(&MadHeader) -> u16 }
function! { MadHeader::set_status => fn(&mut MadHeader, u16) -> &mut MadHeader }
function! { MadHeader::class_specific => fn(&MadHeader) -> u16 }
function! { MadHeader::set_class_specific => fn(&mut MadHeader, u16) -> &mut MadHeader }
function! { MadHeader::transaction_id => fn(&MadHeader) -> u64 }
function! { MadHeader::set_transaction_id => fn(&mut MadHeader, u64) -> &mut MadHeader }
function! { MadHeader::attribute_id => fn(&MadHeader) -> u16 }
function! { MadHeader::set_attribute_id => fn(&mut MadHeader, u16) -> &mut MadHeader }
function! { MadHeader::attribute_modifier => fn(&MadHeader) -> u32 }
function! { MadHeader::set_attribute_modifier => fn(&mut MadHeader, u32) -> &mut MadHeader }

implements! {
    MadInfo => Sized + Send + Sync + Unpin + Clone + Copy + Debug + Default + PartialEq + Eq
}
field! { MadInfo => context: usize }
field! { MadInfo => status: i32 }
field! { MadInfo => remote_qpn: u32 }
field! { MadInfo => remote_qkey: u32 }
field! { MadInfo => remote_lid: u32 }
field! { MadInfo => received: u16 }
field! { MadInfo => pkey_index: u16 }
field! { MadInfo => service_level: u8 }
field! { MadInfo => path_bits: u8 }
field! { MadInfo => has_grh: bool }

implements! { MadPool => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! { MadPool::builder => fn(&Client) -> MadPoolBuilder<'_> }
function! { MadPool::builder_for => fn(&Device) -> MadPoolBuilder<'_> }
function! { MadPool::allocated => fn(&MadPool) -> usize }

implements! { for ['a] MadPoolBuilder<'a> => Sized + Send + Sync + Unpin }
function! {
    for ['a] MadPoolBuilder::<'a>::min => fn(MadPoolBuilder<'a>, u32) -> MadPoolBuilder<'a>
}
function! {
    for ['a] MadPoolBuilder::<'a>::max => fn(MadPoolBuilder<'a>, u32) -> MadPoolBuilder<'a>
}
function! {
    for ['a] MadPoolBuilder::<'a>::grow => fn(MadPoolBuilder<'a>, u32) -> MadPoolBuilder<'a>
}
function! { for ['a] MadPoolBuilder::<'a>::build => fn(MadPoolBuilder<'a>) -> Result<MadPool> }

implements! { PoolKey => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! { PoolKey::new => fn(&MadPool, &Domain) -> Result<PoolKey> }
function! { PoolKey::get => fn(&PoolKey) -> Result<Mad> }
function! { PoolKey::get_wait => fn(&PoolKey, Option<Delta>) -> Result<Mad> }
function! { PoolKey::outstanding => fn(&PoolKey) -> usize }

implements! {
    Retry => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq + Default
}
function! { Retry::new => fn(Delta, u32) -> Retry }

implements! { RmppHeader => Sized + Send + Sync + Unpin + Clone }
function! { RmppHeader::of => fn(&[u8]) -> Result<&RmppHeader> }
function! { RmppHeader::of_mut => fn(&mut [u8]) -> Result<&mut RmppHeader> }
function! { RmppHeader::version => fn(&RmppHeader) -> u8 }
function! { RmppHeader::set_version => fn(&mut RmppHeader, u8) -> &mut RmppHeader }
function! { RmppHeader::packet_type => fn(&RmppHeader) -> u8 }
function! { RmppHeader::set_packet_type => fn(&mut RmppHeader, u8) -> &mut RmppHeader }
function! { RmppHeader::status => fn(&RmppHeader) -> u8 }
function! { RmppHeader::set_status => fn(&mut RmppHeader, u8) -> &mut RmppHeader }
function! { RmppHeader::segment => fn(&RmppHeader) -> u32 }
function! { RmppHeader::set_segment => fn(&mut RmppHeader, u32) -> &mut RmppHeader }
function! { RmppHeader::length_or_window => fn(&RmppHeader) -> u32 }
function! { RmppHeader::set_length_or_window => fn(&mut RmppHeader, u32) -> &mut RmppHeader }
function! { RmppHeader::flags => fn(&RmppHeader) -> u8 }
function! { RmppHeader::set_flags => fn(&mut RmppHeader, u8) -> &mut RmppHeader }
function! { RmppHeader::response_time => fn(&RmppHeader) -> u8 }
function! { RmppHeader::set_response_time => fn(&mut RmppHeader, u8) -> &mut RmppHeader }

implements! { SendId => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }

implements! { VendorHeader => Sized + Send + Sync + Unpin + Clone }
function! { VendorHeader::of => fn(&[u8]) -> Result<&VendorHeader> }
function! { VendorHeader::of_mut => fn(&mut [u8]) -> Result<&mut VendorHeader> }
function! { VendorHeader::oui => fn(&VendorHeader) -> u32 }
function! { VendorHeader::set_oui => fn(&mut VendorHeader, u32) -> &mut VendorHeader }
