//go:build !linux

package host

var newFabric = newAlone
