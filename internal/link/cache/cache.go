// Package cache is a bounded map, for paths and what goes with them. Peers
// choose the keys, so nothing that is kept by peer may grow without limit.
package cache

import (
	"maps"
	"sync"
)

// Limit is the most entries that a Map holds.
const Limit = 4096

// A Map forgets an arbitrary entry to make room for a new one. The zero value is
// empty, and it is safe for concurrent use.
type Map[K comparable, V any] struct {
	mu sync.RWMutex
	m  map[K]V
}

// Get returns the value of k.
func (c *Map[K, V]) Get(k K) (V, bool) {
	c.mu.RLock()
	v, ok := c.m[k]
	c.mu.RUnlock()
	return v, ok
}

// Add gives k the value v unless it has one, and returns the value that it has.
func (c *Map[K, V]) Add(k K, v V) V {
	c.mu.Lock()
	defer c.mu.Unlock()
	if old, ok := c.m[k]; ok {
		return old
	}
	c.insert(k, v)
	return v
}

// Set gives k the value v, in place of any that it has.
func (c *Map[K, V]) Set(k K, v V) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.m, k)
	c.insert(k, v)
}

func (c *Map[K, V]) insert(k K, v V) {
	if c.m == nil {
		c.m = map[K]V{}
	}
	if len(c.m) >= Limit {
		for victim := range c.m {
			delete(c.m, victim)
			break
		}
	}
	c.m[k] = v
}

// DeleteFunc forgets the entries for which del returns true.
func (c *Map[K, V]) DeleteFunc(del func(K, V) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.m, del)
}
