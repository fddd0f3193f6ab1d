// SPDX-License-Identifier: GPL-2.0

//! The pins for the SA's views.

use crate::names::*;

implements! { NodeRecord => Sized + Send + Sync + Unpin + Clone }
function! { NodeRecord::of => fn(&[u8]) -> Result<&NodeRecord> }
function! { NodeRecord::of_mut => fn(&mut [u8]) -> Result<&mut NodeRecord> }
function! { NodeRecord::lid => fn(&NodeRecord) -> u16 }
function! { NodeRecord::set_lid => fn(&mut NodeRecord, u16) -> &mut NodeRecord }
function! { NodeRecord::node_type => fn(&NodeRecord) -> u8 }
function! { NodeRecord::set_node_type => fn(&mut NodeRecord, u8) -> &mut NodeRecord }
function! { NodeRecord::ports => fn(&NodeRecord) -> u8 }
function! { NodeRecord::set_ports => fn(&mut NodeRecord, u8) -> &mut NodeRecord }
function! { NodeRecord::node_guid => fn(&NodeRecord) -> u64 }
function! { NodeRecord::set_node_guid => fn(&mut NodeRecord, u64) -> &mut NodeRecord }
function! { NodeRecord::port_guid => fn(&NodeRecord) -> u64 }
function! { NodeRecord::set_port_guid => fn(&mut NodeRecord, u64) -> &mut NodeRecord }
function! { NodeRecord::port => fn(&NodeRecord) -> u8 }
function! { NodeRecord::set_port => fn(&mut NodeRecord, u8) -> &mut NodeRecord }
constant! { NodeRecord::ATTRIBUTE_ID => u16 }
constant! { NodeRecord::LID => u64 }
constant! { NodeRecord::NODE_GUID => u64 }
constant! { NodeRecord::PORT_GUID => u64 }
call! { (mad: &[u8]) -> Result<impl Iterator<Item = &NodeRecord>> = NodeRecord::table(mad) }
function! { NodeRecord::description => fn(&NodeRecord) -> &[u8] }

implements! { PathRecord => Sized + Send + Sync + Unpin + Clone }
function! { PathRecord::of => fn(&[u8]) -> Result<&PathRecord> }
function! { PathRecord::of_mut => fn(&mut [u8]) -> Result<&mut PathRecord> }
function! { PathRecord::dgid => fn(&PathRecord) -> u128 }
function! { PathRecord::set_dgid => fn(&mut PathRecord, u128) -> &mut PathRecord }
function! { PathRecord::sgid => fn(&PathRecord) -> u128 }
function! { PathRecord::set_sgid => fn(&mut PathRecord, u128) -> &mut PathRecord }
function! { PathRecord::dlid => fn(&PathRecord) -> u16 }
function! { PathRecord::set_dlid => fn(&mut PathRecord, u16) -> &mut PathRecord }
function! { PathRecord::slid => fn(&PathRecord) -> u16 }
function! { PathRecord::set_slid => fn(&mut PathRecord, u16) -> &mut PathRecord }
function! { PathRecord::hop_limit => fn(&PathRecord) -> u8 }
function! { PathRecord::set_hop_limit => fn(&mut PathRecord, u8) -> &mut PathRecord }
function! { PathRecord::traffic_class => fn(&PathRecord) -> u8 }
function! { PathRecord::set_traffic_class => fn(&mut PathRecord, u8) -> &mut PathRecord }
function! { PathRecord::pkey => fn(&PathRecord) -> u16 }
function! { PathRecord::set_pkey => fn(&mut PathRecord, u16) -> &mut PathRecord }
constant! { PathRecord::ATTRIBUTE_ID => u16 }
constant! { PathRecord::DGID => u64 }
constant! { PathRecord::SGID => u64 }
constant! { PathRecord::DLID => u64 }
constant! { PathRecord::SLID => u64 }
constant! { PathRecord::TRAFFIC_CLASS => u64 }
constant! { PathRecord::PKEY => u64 }
constant! { PathRecord::SERVICE_LEVEL => u64 }
call! { (mad: &[u8]) -> Result<impl Iterator<Item = &PathRecord>> = PathRecord::table(mad) }
function! { PathRecord::flow_label => fn(&PathRecord) -> u32 }
function! { PathRecord::service_level => fn(&PathRecord) -> u8 }
function! { PathRecord::set_service_level => fn(&mut PathRecord, u8) -> &mut PathRecord }
function! { PathRecord::mtu => fn(&PathRecord) -> u32 }
function! { PathRecord::rate => fn(&PathRecord) -> u8 }

implements! { SaHeader => Sized + Send + Sync + Unpin + Clone }
function! { SaHeader::of => fn(&[u8]) -> Result<&SaHeader> }
function! { SaHeader::of_mut => fn(&mut [u8]) -> Result<&mut SaHeader> }
function! { SaHeader::sm_key => fn(&SaHeader) -> u64 }
function! { SaHeader::set_sm_key => fn(&mut SaHeader, u64) -> &mut SaHeader }
function! { SaHeader::attribute_offset => fn(&SaHeader) -> u16 }
function! { SaHeader::set_attribute_offset => fn(&mut SaHeader, u16) -> &mut SaHeader }
function! { SaHeader::component_mask => fn(&SaHeader) -> u64 }
function! { SaHeader::set_component_mask => fn(&mut SaHeader, u64) -> &mut SaHeader }
constant! { SaHeader::CLASS => u8 }
constant! { SaHeader::VERSION => u8 }
constant! { SaHeader::GET_TABLE => u8 }
call! {
    (mad: &[u8], attribute_id: u16, size: usize) -> Result<impl Iterator<Item
        = &[u8]>> = SaHeader::records(mad, attribute_id, size)
}
