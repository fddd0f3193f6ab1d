/* SPDX-License-Identifier: GPL-2.0 */

void ibal_helper_get_net(struct net *net)
{
	get_net(net);
}

void ibal_helper_put_net(struct net *net)
{
	put_net(net);
}

struct net *ibal_helper_current_net(void)
{
	return current->nsproxy ? current->nsproxy->net_ns : NULL;
}

struct net *ibal_helper_dev_net_rcu(const struct net_device *device)
{
	return dev_net_rcu(device);
}
