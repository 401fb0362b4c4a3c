package nic_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/verbena-rdma/verbena"
	_ "github.com/verbena-rdma/verbena/nic"
)

// A program asks for a card by name, and falls back on the software adapter.
// With verbena.Open("") it would get any active card.
func Example() {
	dev, err := verbena.Open("mlx5_99")
	if errors.Is(err, verbena.ErrNoDevice) {
		dev, err = verbena.Open(verbena.Software)
	}
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	fmt.Println(dev.Name())
	// Output: verbena0
}
